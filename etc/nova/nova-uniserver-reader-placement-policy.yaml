# Lets the readers of one project use every nova-uniserver command that only reads.
# Put it into /etc/placement/policy.d/ beside each placement API, and replace PROJECT_ID.

"uniserver_placement_reader": "role:reader and not role:member and project_id:PROJECT_ID"

# Each of the rest is placement's default, or the reader.
"placement:allocation_candidates:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:allocations:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:resource_classes:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:resource_providers:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:resource_providers:allocations:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:resource_providers:inventories:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:resource_providers:traits:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:traits:list": "rule:admin_or_service_api or rule:uniserver_placement_reader"
"placement:usages": "rule:admin_or_project_reader_or_service_api or rule:uniserver_placement_reader"
