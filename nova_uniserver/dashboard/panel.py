"""The panel's entry in Horizon's menu, and who may open its pages."""

from collections.abc import Mapping
from typing import Any

import horizon


class HostHealth(horizon.Panel):
    name = "Host Health"
    slug = "uniserver"
    permissions = ("openstack.services.compute",)

    def allowed(self, context: Mapping[str, Any]) -> bool:
        # A policy rule would let everyone in where Horizon lacks Nova's policy file.
        # Nova accepts only a token that is scoped to a project.
        user = context["request"].user
        return bool(user.is_superuser and not user.system_scoped)
