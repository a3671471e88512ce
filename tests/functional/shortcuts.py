"""Patches that let Nova and its libraries give the same answers with less work.

None of them touches our code, or remembers anything that a database holds.
"""

import functools
import inspect
import types

import sqlalchemy.orm
from nova.api.openstack.compute import routes
from nova.context import is_user_context
from nova.db.main import api as database
from oslo_config import cfg
from oslo_policy import _checks, policy
from oslo_versionedobjects import base

_routers, _controllers = [], {}


def share_the_router(patch):
    """Build the compute API's routes once, and each controller when it is called."""

    def when_called(build):
        def controller(environ, start_response):
            if build not in _controllers:
                _controllers[build] = build()
            return _controllers[build](environ, start_response)

        return lambda: controller

    def lazily(methods):
        if isinstance(methods, str):
            return methods
        return {
            method: [when_called(build), action]
            for method, (build, action) in methods.items()
        }

    def router_for_a_new_cloud(*args, **kwargs):
        # A controller holds the RPC clients of its cloud.
        _controllers.clear()
        if not _routers:
            _routers.append(routes.APIRouterV21())
        return _routers[0]

    lazy = tuple((path, lazily(methods)) for path, methods in routes.ROUTE_LIST)
    patch.setattr(routes, "ROUTE_LIST", lazy)
    patch.setattr(routes.APIRouterV21, "factory", router_for_a_new_cloud)


def keep_the_values_of_options(patch):
    """Each RPC client registers the same options, which empties oslo.config's cache."""
    register = cfg.ConfigOpts.register_opts

    def register_if_new(conf, opts, group=None):
        opts = list(opts)
        known = conf._groups[group]._opts if group in conf._groups else {}
        if not (opts and all(known.get(o.dest, {}).get("opt") is o for o in opts)):
            register(conf, opts, group)

    patch.setattr(cfg.ConfigOpts, "register_opts", register_if_new)


def load_each_policy_once(patch):
    """Each check looks for policy files, so a test must now reload after an edit."""
    load = policy.Enforcer.load_rules

    def load_if_new(enforcer, force_reload=False):
        def state():
            return enforcer.rules, len(enforcer.registered_rules)

        if force_reload or getattr(enforcer, "loaded", None) != state():
            load(enforcer, force_reload)
            enforcer.loaded = state()

    arguments = functools.cache(inspect.getfullargspec)
    quick = types.SimpleNamespace(getfullargspec=lambda call: arguments(call.__func__))
    patch.setattr(policy.Enforcer, "load_rules", load_if_new)
    patch.setattr(_checks, "inspect", quick)


def look_fields_up_by_name(patch):
    """An object lists all of its fields each time that it is asked about one."""
    is_set = base.VersionedObject.obj_attr_is_set

    def is_set_quickly(self, name):
        if name in self.fields:
            return hasattr(self, "_obj_" + name)
        return is_set(self, name)

    patch.setattr(base.VersionedObject, "obj_attr_is_set", is_set_quickly)


def load_metadata_by_key(patch):
    """For a server's metadata, SQLAlchemy would build a new subquery each time."""
    patch.setattr(sqlalchemy.orm, "subqueryload", sqlalchemy.orm.immediateload)


def keep_the_query_for_a_server(patch):
    """Nova builds it anew each time that it reads or saves a server."""
    build, queries = database._build_instance_get, {}

    def build_once(context, columns_to_join=None):
        owner = is_user_context(context) and (context.project_id,)
        key = owner, context.read_deleted, repr(columns_to_join)
        if key not in queries:
            queries[key] = build(context, columns_to_join).with_session(None)
        return queries[key].with_session(context.session)

    patch.setattr(database, "_build_instance_get", build_once)


def keep_the_aliases_of_tables(patch):
    """Placement makes them for each query, and each copies all of a table's columns."""
    alias, aliases = sqlalchemy.alias, {}

    def alias_once(table, name=None):
        if not (name and isinstance(table, sqlalchemy.Table)):
            return alias(table, name)
        # A subquery that shared an alias with its outer query would be correlated.
        caller = inspect.currentframe().f_back
        key = table, name, caller.f_code, caller.f_lineno
        if key not in aliases:
            aliases[key] = alias(table, name)
        return aliases[key]

    patch.setattr(sqlalchemy, "alias", alias_once)


ALL = (
    share_the_router,
    keep_the_values_of_options,
    load_each_policy_once,
    look_fields_up_by_name,
    load_metadata_by_key,
    keep_the_query_for_a_server,
    keep_the_aliases_of_tables,
)
