diff <(seq 5) <(seq 5) && echo "process substitution"
cat /dev/stdin <<<"here string" >/dev/stdout
echo "to stderr" >/dev/stderr
mkfifo pipe; echo "named pipe" >pipe & cat pipe; wait
yes | head -1 || echo "SIGPIPE: $?"
timeout 0.1 sleep 10 || echo "timeout: $?"
trap 'echo trapped' USR1; kill -USR1 $$

mkdir -p tree/deep; seq 1000 >tree/deep/ünï; ln -s deep/ünï tree/link; chmod 640 tree/deep/ünï
tar -czf tree.tgz tree; mkdir copy; tar -xpzf tree.tgz -C copy; cp -a copy/tree again
find again -type f -printf '%P %m %s\n'; awk '{ sum += $1 } END { print sum }' again/link
mv "$(mktemp)" moved; install -m 755 moved installed; sed -i s/1/one/ again/deep/ünï; ls -R again

echo ünï | wc -m
head -c 16 /dev/urandom | wc -c
TZ=Asia/Tokyo date -d @0
ps -o comm= -p $$
whoami >/dev/null; id -gn >/dev/null; hostname >/dev/null; df . >/dev/null; nproc
flock lock echo locked
script -qec 'test -t 1 && echo terminal' /dev/null
