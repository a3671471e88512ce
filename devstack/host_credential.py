"""Creates or deletes a devstack node's application credential.

The openstack command cannot do this safely here: devstack points it at the admin's
cloud, and may pass it through a server that logs its arguments.
"""

import argparse
import json
import sys
from pathlib import Path

from keystoneauth1 import exceptions, session
from keystoneauth1.identity.base import BaseIdentityPlugin
from oslo_config import cfg

from nova_uniserver.conf import auth
from nova_uniserver.exception import BadInput

# Access rules match the whole path, and devstack serves each API under a prefix.
PREFIXES = {"compute": "/compute", "placement": "/placement"}


def read_rules(path: Path) -> list[dict[str, str]]:
    try:
        rules = [
            {
                "service": rule["service"],
                "method": rule["method"],
                "path": PREFIXES[rule["service"]] + rule["path"],
            }
            for rule in json.loads(path.read_bytes())
        ]
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: {error}") from None
    except (KeyError, TypeError):
        raise BadInput(
            f"{path}: must be a list of rules, each with a method, a path and the "
            f"service {' or '.join(PREFIXES)}"
        ) from None
    if not rules:
        raise BadInput(f"{path}: has no rules, so the credential would be unlimited")
    return rules


def log_in(config_file: str) -> tuple[session.Session, str]:
    """The user's session, and the URL of its application credentials."""
    conf = cfg.ConfigOpts()
    conf.register_opts(auth.OPTS, group=auth.GROUP)
    conf([], default_config_files=[config_file], default_config_dirs=[])
    keystone = auth.access(conf).session
    assert isinstance(keystone.auth, BaseIdentityPlugin)
    user = keystone.get_user_id()
    return keystone, f"{keystone.auth.auth_url}/v3/users/{user}/application_credentials"


def delete(keystone: session.Session, url: str, name: str) -> None:
    for each in keystone.get(url).json()["application_credentials"]:
        if each["name"] == name:
            keystone.delete(f"{url}/{each['id']}")


def create(
    keystone: session.Session, url: str, name: str, rules: list[dict[str, str]]
) -> str:
    wanted = {"name": name, "roles": [{"name": "admin"}], "access_rules": rules}
    answer = keystone.post(url, json={"application_credential": wanted}).json()
    return "{id} {secret}".format_map(answer["application_credential"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config_file", help="has the user's [uniserver_auth]")
    parser.add_argument("name")
    actions = parser.add_subparsers(dest="action", required=True)
    creating = actions.add_parser("create", help="print the new ID and secret")
    creating.add_argument("rules", type=Path)
    actions.add_parser("delete")
    args = parser.parse_args()
    try:
        rules = read_rules(args.rules) if args.action == "create" else None
        keystone, url = log_in(args.config_file)
        # Keystone shows a secret only once, so an old credential is of no use.
        delete(keystone, url, args.name)
        if rules:
            print(create(keystone, url, args.name, rules))
    except BadInput as error:
        sys.exit(str(error))
    except exceptions.Unauthorized:
        sys.exit(
            "Keystone refused the login. The controller needs this plug-in too, "
            "and the same SERVICE_PASSWORD."
        )
    except exceptions.ClientException as error:
        sys.exit(f"Keystone: {error}")


if __name__ == "__main__":
    main()
