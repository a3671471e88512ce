"""What the Nova in this environment can do."""

import importlib.util

from nova.objects import migration


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


#: The scheduler claims room in placement, and a migration holds that on its source.
CLAIMS = _has("nova.objects.selection")
#: A migration's record names the user who asked for it.
MIGRATION_USERS = "user_id" in migration.Migration.fields
#: The scheduler and the API serve several cells.
CELLS = _has("nova.compute.multi_cell_list")
