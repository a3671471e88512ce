# Lets the readers of one project use every nova-uniserver command that only reads.
# For Nova 29 to 34. Put it into /etc/nova/policy.d/ beside each compute API, and
# replace PROJECT_ID. First read the page "Readers" of the manual.

"uniserver_login": "role:reader and not role:member and project_id:PROJECT_ID"

# Whatever the policy says, Nova finds another project's server only for a request that
# has is_admin. Nova sets that flag by this rule, once, while the flag has no value yet.
# Only then does a reader pass. Each later check of the rule refuses the reader.
# With enforce_new_defaults = false, the flag alone would allow everything. A reader then
# passes project_member_api, and so does not get the flag.
"context_is_admin": "role:admin or (rule:uniserver_login and not is_admin:True and not is_admin:False and user_id:%(user_id)s and not rule:project_member_api)"

# These two would go by the flag.
"admin_api": "rule:context_is_admin"
"admin_or_owner": "rule:context_is_admin or project_id:%(project_id)s"

"uniserver_reader": "rule:uniserver_login and is_admin:True"

# Each of the rest is Nova's default, or the reader.
"os_compute_api:os-aggregates:index": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-aggregates:show": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-extended-server-attributes": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-hypervisors:list-detail": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-hypervisors:show": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-hypervisors:uptime": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-instance-actions:events": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-instance-actions:events:details": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-migrations:index:all_projects": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-migrations:index:host": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-server-groups:index:all_projects": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-services:list": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:servers:allow_all_filters": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:servers:detail:get_all_tenants": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:servers:index:get_all_tenants": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:servers:migrations:show": "rule:context_is_admin or rule:uniserver_reader"
"os_compute_api:os-instance-actions:list": "rule:project_reader_or_admin or rule:uniserver_reader"
"os_compute_api:os-instance-actions:show": "rule:project_reader_or_admin or rule:uniserver_reader"
"os_compute_api:os-server-shares:index": "rule:project_reader_or_admin or rule:uniserver_reader"
"os_compute_api:os-volumes-attachments:index": "rule:project_reader_or_admin or rule:uniserver_reader"
"os_compute_api:servers:show": "rule:project_reader_or_admin or rule:uniserver_reader"
"os_compute_api:servers:show:flavor-extra-specs": "rule:project_reader_or_admin or rule:uniserver_reader"
# Nova 29 and 31 lack project_manager_or_admin. They log that, and let nobody pass it.
"os_compute_api:os-migrations:index": "rule:context_is_admin or rule:project_manager_or_admin or rule:uniserver_reader"
