"""nova-uniserver power status and power list"""

import argparse

from nova_uniserver.cli import fleet, output


class PowerStatus(fleet.OverviewCommand, output.Card):
    """Show which hosts are parked, extended or hot, and the energy saved.

    The name of each figure says whether it is measured or estimated.
    """

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        from nova_uniserver.status import power

        found = power.read(self.overview(parsed_args))
        saved, bases = found.saved, (power.MEASURED, power.ESTIMATED)
        totals = {
            "parking_saved_kwh_measured": saved and saved.parked_measured,
            "parking_saved_kwh_estimated": saved and saved.parked_estimated,
            "margins_saved_kwh_estimated": saved and saved.margins_estimated,
        }
        return output.fields(
            {
                "hosts": len(found.hosts),
                "parked": found.parked,
                "not_woken": found.not_woken,
                "extended": found.extended,
                "hot": [each.host for each in found.hosts if each.hot],
                **{f"draws_watts_{b}": round(found.watts(b)) for b in bases},
                **{f"saves_watts_{b}": round(found.saves_watts(b)) for b in bases},
                **{name: kwh and round(kwh, 6) for name, kwh in totals.items()},
                "counted_since": output.moment(saved.since if saved else None),
                "counted_until": output.moment(saved.until if saved else None),
            }
        )


class PowerList(fleet.OverviewCommand, output.Table):
    """List each host's power, what it saves, and its inlet temperature."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.status import power

        return power.HostPower._fields, power.read(self.overview(parsed_args)).hosts
