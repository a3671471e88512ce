"""What the Ceph profile adds to the lab: Ceph, Cinder, Open vSwitch and SSH."""
