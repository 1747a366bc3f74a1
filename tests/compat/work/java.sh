cat >Work.java <<'EOF'
import java.net.*;
import java.nio.file.*;
import java.security.*;
import java.time.*;
import java.util.stream.*;
import javax.net.ssl.*;

public class Work {
    public static void main(String[] arguments) throws Exception {
        System.out.println(LongStream.range(0, 100000).parallel().sum());
        System.out.println(Files.readString(Files.writeString(Files.createTempFile("a", "b"), "ünï")));
        System.out.println(new ProcessBuilder("true").start().waitFor());
        System.out.println(Instant.EPOCH.atZone(ZoneId.of("Asia/Tokyo")));
        System.out.println(new SecureRandom().generateSeed(8).length);
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init((KeyStore) null);
        System.out.println(((X509TrustManager) trust.getTrustManagers()[0]).getAcceptedIssuers().length > 0);
        try (var server = new ServerSocket(0); var client = new Socket("localhost", server.getLocalPort())) {
            client.getOutputStream().write(42);
            System.out.println(server.accept().getInputStream().read());
        }
    }
}
EOF
javac Work.java
jar --create --file work.jar --main-class Work Work.class
java -jar work.jar
