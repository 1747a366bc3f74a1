"""Which of a caller's variables are sent to the daemon, and which switch lets each one in."""

import fnmatch
import re
from collections.abc import Iterable, Mapping

Variables = tuple[tuple[str, str], ...]

CERTIFICATES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NIX_SSL_CERT_FILE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
    *("REQUESTS_CA_BUNDLE", "PIP_CERT", "HTTPLIB2_CA_CERTS", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
    *("npm_config_cafile", "CONDA_SSL_VERIFY"),
)
TOOLCHAINS = (
    *("LANG", "LANGUAGE", "LC_*", "LOCPATH", "LOCALE_ARCHIVE", "TZ", "TZDIR", "XDG_*_HOME"),
    *CERTIFICATES,
    *("CI", "NO_COLOR", "SOURCE_DATE_EPOCH", "PRE_COMMIT_HOME", "PLAYWRIGHT_BROWSERS_PATH"),
    # Version managers.
    *("PYENV_*", "RBENV_*", "NODENV_*", "GOENV_*", "JENV_*", "NVM_*", "FNM_*", "ASDF_*", "MISE_*"),
    *("VOLTA_HOME", "RUSTUP_*", "SDKMAN_*", "COREPACK_*"),
    # Languages.
    *("PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PIP_*", "UV_*", "POETRY_*"),
    *("NODE_ENV", "NODE_OPTIONS", "NODE_PATH", "PNPM_HOME", "YARN_*", "BUN_INSTALL*"),
    *("NPM_CONFIG_*", "npm_config_cache", "npm_config_registry", "npm_config_*offline"),
    *("npm_config_store_dir", "npm_config_userconfig", "npm_config_ignore_scripts"),
    *("pnpm_config_store_dir", "CARGO_*", "RUSTC*", "RUST*FLAGS", "RUST_BACKTRACE"),
    *("GOROOT", "GOPATH", "GOBIN", "GOMODCACHE", "GOCACHE", "GOFLAGS", "GOPROXY", "GOPRIVATE"),
    *("GONOPROXY", "GONOSUMDB", "GOSUMDB", "GOINSECURE", "GOTOOLCHAIN", "GOEXPERIMENT", "GOWORK"),
    *("GOOS", "GOARCH", "GOAMD64", "GOARM", "GO111MODULE", "GODEBUG", "GOENV", "CGO_*"),
    *("JAVA_HOME", "JAVA_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "CLASSPATH"),
    *("M2_HOME", "MAVEN_HOME", "MAVEN_OPTS", "MAVEN_ARGS"),
    *("GRADLE_HOME", "GRADLE_USER_HOME", "GRADLE_OPTS"),
    *("GEM_HOME", "GEM_PATH", "RUBYOPT", "RUBYLIB", "PERL5LIB"),
    *("CC", "CXX", "CPP", "FC", "AR", "LD", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "FFLAGS", "LDFLAGS"),
    *("LDLIBS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "CMAKE_*"),
)
# These go in as they are.
GIT_IDENTITY = ("GIT_AUTHOR_*", "GIT_COMMITTER_*", "EMAIL", "TZ", "GIT_DEFAULT_HASH")
# These say where the daemon finds settings and agents, and do not go in.
GIT_SETTINGS = (
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "XDG_CONFIG_HOME"),
    *("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_*", "GIT_CONFIG_VALUE_*"),
)
AGENTS = ("SSH_AUTH_SOCK", "GNUPGHOME")

# Lists more variables to send, which the daemon takes only as the values of the config's secrets.
SECRETS_TO_SEND = "SANDBOXD_SEND_SECRETS"

_MAX_VALUE = 8192
_SECRET = "TOKEN|PASSW|SECRET|CREDENTIAL|_AUTH$|_KEY$"


def pattern(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, names)))


# Without `pattern`, since compiling it would be a quarter of `sandboxd run`'s time.
_SENT = frozenset((*TOOLCHAINS, *GIT_IDENTITY, *GIT_SETTINGS, *AGENTS))
_SENT_AROUND = [name.split("*") for name in _SENT if "*" in name]
_SENT_STARTS = tuple(start for start, _ in _SENT_AROUND)


def _is_sent(name: str) -> bool:
    if not name.startswith(_SENT_STARTS):
        return name in _SENT
    around = (name.startswith(a) and name[len(a) :].endswith(z) for a, z in _SENT_AROUND)
    return name in _SENT or any(around)


def to_send(environment: Mapping[str, str]) -> dict[str, str]:
    usual = (name for name in filter(_is_sent, environment) if not re.search(_SECRET, name.upper()))
    return {
        name: value
        for name in (*usual, *environment.get(SECRETS_TO_SEND, "").split())
        if name in environment
        and len(value := environment[name]) <= _MAX_VALUE
        and ((name + value).isprintable() or not re.search("[\0\ud800-\udfff]", name + value))
        and "=" not in name
    }
