"""What systemd says of a service, and the files that change one."""
