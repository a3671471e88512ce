"""One history of errors, as each tool writes it."""

import datetime
import json

from nova_uniserver.policy.errors import Severity

#: 2023-12-31T23:00:00Z, so that the history crosses a year's end.
START = 1_704_063_600
LABEL = "CPU_SrcID#0_MC#1_Chan#2_DIMM#0"
#: Time, severity and address.
HISTORY = [
    (START, Severity.CORRECTED, 0x2_4680_1040),
    (START + 1000, Severity.CORRECTED, 0x2_4680_1040),
    (START + 7000, Severity.UNCORRECTED, 0x3_1357_9080),
]


def date(time, form):
    return datetime.datetime.fromtimestamp(time, datetime.UTC).strftime(form)


def status(severity):
    return "8c00004000010090" if severity == "corrected" else "bc00000000010090"


def edac(severity="corrected", address=0x2_4680_1040, count=1):
    return (
        f"EDAC MC1: {count} {'CE' if severity == 'corrected' else 'UE'} memory read "
        f"error on {LABEL} (channel:2 slot:0 page:{address >> 12:#x} "
        f"offset:{address & 0xFFF:#x} grain:32 syndrome:0x0 - err_code:0x0001:0x0090 "
        "socket:0 imc:1 rank:0 bg:1 ba:3 row:0x1a2b col:0x3f8)"
    )


def machine_check(time, severity, address, prefix="mce: [Hardware Error]:"):
    return [
        f"{prefix} CPU 4: Machine Check: 0 Bank 13: {status(severity)}",
        f"{prefix} TSC 0 ADDR {address:x} MISC 86",
        f"{prefix} PROCESSOR 0:50654 TIME {time} SOCKET 0 APIC 8",
    ]


def kernel_messages():
    for time, severity, address in HISTORY:
        yield time, "usb 1-1: new high-speed USB device number 2 using xhci_hcd"
        yield time, "mce: [Hardware Error]: Machine check events logged"
        yield time, "EDAC skx MC1: HANDLING MCE MEMORY ERROR"
        for line in machine_check(time, severity, address, "EDAC skx MC1:"):
            yield time, line
        yield time, edac(severity, address)


def stamped(form, ahead=0):
    return "".join(f"{date(t + ahead, form)} {text}\n" for t, text in kernel_messages())


def journal_entries():
    for number, (time, text) in enumerate(kernel_messages()):
        yield {
            "__CURSOR": f"s=1;i={number:x}",
            "__REALTIME_TIMESTAMP": f"{time}000000",
            "_HOSTNAME": "node1",
            "SYSLOG_IDENTIFIER": "kernel",
            "MESSAGE": text,
        }


def export():
    binary = "NOTE\n\x0c\0\0\0\0\0\0\0\n\nMESSAGE=no\n"
    return "".join(
        "".join(f"{name}={value}\n" for name, value in each.items()) + binary + "\n"
        for each in journal_entries()
    )


def mcelog(prefix=""):
    lines = []
    for time, severity, address in HISTORY:
        lines += [
            "Hardware event. This is not a software error.",
            "MCE 0",
            "CPU 4 BANK 13 ",
            f"MISC 86 ADDR {address:x} ",
            f"TIME {time} {date(time, '%a %b %e %T %Y')}",
            "MCi status:",
            "MCA: MEMORY CONTROLLER RD_CHANNEL0_ERR",
            f"STATUS {status(severity)} MCGSTATUS 0",
            "MCGCAP f000c14 APICID 8 SOCKETID 0 ",
            "CPUID Vendor Intel Family 6 Model 85",
        ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def ecc(severity):
    return "Correctable ECC" if severity == "corrected" else "Uncorrectable ECC"


def sel(ahead=0):
    return "".join(
        f"{n:4x} | {date(time + ahead, '%m/%d/%Y | %T')} | Memory #0x02 | "
        f"{ecc(severity)} (DIMM A1) | Asserted\n"
        for n, (time, severity, _) in enumerate(HISTORY, 9)
    )


def redfish(history=HISTORY):
    members = [
        {
            "Id": str(time),
            "Created": date(time, "%FT%T+00:00"),
            "EntryType": "SEL",
            "SensorType": "Memory",
            "Message": f"{ecc(severity)} on DIMM A1",
        }
        for time, severity, _ in reversed(history)
    ]
    return json.dumps({"Members": members}, indent=2)


#: These name their host, node1.
NAMED = {
    "syslog": stamped("%b %e %T node1 kernel: [ 4711.000001]"),
    "syslog, ISO": stamped("%FT%T.000000+02:00 node1 kernel:", ahead=7200),
    "syslog, through grep": stamped("/var/log/kern.log.1:%b %e %T node1 kernel:"),
    "short": "-- Boot 1f --\n" + stamped("%b %d %T node1 kernel:"),
    "short-precise": stamped("%b %d %T.000000 node1 kernel:"),
    "short-iso": stamped("%FT%T+0000 node1 kernel:"),
    "short-full": stamped("%a %F %T UTC node1 kernel:"),
    "export": export(),
    "json": "".join(json.dumps(each) + "\n" for each in journal_entries()),
    "json-pretty": "".join(json.dumps(e, indent=8) + "\n" for e in journal_entries()),
    "mcelog, in syslog": mcelog("2024-01-01T02:00:00Z node1 mcelog[71]: "),
}
WITH_ADDRESSES = {
    **NAMED,
    "dmesg -T": stamped("[%a %b %e %T %Y]"),
    "dmesg, ISO": stamped("%FT%T,000000+00:00"),
    "no hostname": stamped("%b %d %T kernel:"),
    "machine checks alone": "".join(
        f"[ 12.000001] {line}\n" for each in HISTORY for line in machine_check(*each)
    ),
    "mcelog": mcelog(),
}
ALL = {
    **WITH_ADDRESSES,
    "sel": sel(),
    "redfish": redfish(),
    "redfish, pages": redfish(HISTORY[:2]) + redfish(HISTORY[1:]),
}
