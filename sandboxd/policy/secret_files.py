"""Which files of a project hold secrets, going by their names."""

import fnmatch
import re
from typing import Literal

Kind = Literal["secret", "key", "script", "settings", "git"]

# In lower case. The first kind that matches counts.
_NAMES: dict[Kind, str] = {
    # Hidden.
    "secret": """.env .env.* .env-* .env_* *.env .envrc.* .dev.vars .dev.vars.* .flaskenv
        .netrc _netrc .pypirc .git-credentials .pgpass .my.cnf .s3cfg .htpasswd .dockercfg
        .vault-token .vault_pass* .vault-pass* .terraformrc credentials.tfrc.json .secrets
        *.tfstate *.tfstate.* *.tfvars *.tfvars.json kubeconfig *.kubeconfig
        secrets.toml secrets.yaml secrets.yml secrets.json credentials.toml client_secret*.json
        id_rsa id_dsa id_ecdsa id_ed25519 id_ecdsa_sk id_ed25519_sk master.key
        *.p12 *.pfx *.jks *.ppk""",
    # Hidden if there is a private key in it.
    "key": """*.pem *.key *.p8 *.pk8 *.asc *_rsa *_dsa *_ecdsa *_ed25519 *_key *-key
        id_rsa* id_dsa* id_ecdsa* id_ed25519* *service?account*.json *serviceaccount*.json
        *key.json *adminsdk*.json""",
    # Hidden if there is a credential in it.
    "script": ".envrc credentials credentials.json auth.json",
    # Shown without their credentials.
    "settings": ".npmrc .yarnrc .yarnrc.yml pip.conf .condarc .gemrc",
    "git": "config config.worktree fetch_head",
}
_PATTERN = re.compile(
    "|".join(
        f"(?P<{kind}>{'|'.join(map(fnmatch.translate, names.split()))})"
        for kind, names in _NAMES.items()
    )
)
GLOBS = [glob for names in _NAMES.values() for glob in names.split()]
# Asked of every file in a project, so most names must be ruled out faster than that.
_PARTS = [re.split(r"[*?]", glob) for glob in GLOBS]
_STARTS = tuple(parts[0] for parts in _PARTS if parts[0])
_ENDS = tuple({parts[-1] for parts in _PARTS if parts[-1] and not parts[0]})
_PUBLIC = re.compile(r"(^|[._-])(example|sample|template|tmpl|tpl|dist|defaults?|schema)(\.|$)")
_SOURCE = (".pub", ".md", ".py", ".js", ".mjs", ".cjs", ".ts", ".lock.info")

MAX_BYTES = 16 << 20  # of a file whose content is looked at


def kind_of(name: str) -> Kind | None:
    name = name.lower()
    if not (name.startswith(_STARTS) or name.endswith(_ENDS) or ".tfstate." in name):
        return None
    if not (found := _PATTERN.match(name)) or name.endswith(_SOURCE):
        return None
    kind = next(kind for kind in _NAMES if found[kind])
    # A key for example.com is still a key, and `default` is a Terraform workspace.
    is_public = kind == "secret" and ".tfstate" not in name and _PUBLIC.search(name)
    return None if is_public else kind
