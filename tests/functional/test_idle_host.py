"""What a healthy host adds to Nova's periodic report."""

from unittest import mock

from nova import context, objects

from nova_uniserver.compat import abilities


def test_a_report_without_news_does_not_save_the_node(site):
    site.boot(3, host="a")
    manager, admin = site.machines["a"].manager, context.get_admin_context()
    for _ in range(2):
        manager.update_available_resource(admin)
    with mock.patch.object(
        objects.ComputeNode, "save", autospec=True, side_effect=objects.ComputeNode.save
    ) as save:
        for _ in range(3):
            manager.update_available_resource(admin)
    # Ocata's hosts date each list of guests.
    assert save.called is not abilities.CLAIMS
