"""No option of Nova's is mistaken for one of ours in the wrong place."""

from nova.conf import opts

from nova_uniserver import conf


def test_every_option_of_novas_may_be_set(tmp_path):
    path = tmp_path / "nova.conf"
    lines = ["[database]", "retry_interval = 1", "[cache]", "enabled = true"]
    for group, options in opts.list_opts():
        lines.append(f"[{getattr(group, 'name', group)}]")
        lines += [f"{each.dest} = 1" for each in options]
    path.write_text("\n".join([*lines, "[uniserver]", "dry_run = true"]))
    assert conf.load([str(path)]).uniserver.dry_run
