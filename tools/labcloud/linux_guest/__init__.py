"""The Linux guest of the Ceph profile: its image, and the records that it writes."""
