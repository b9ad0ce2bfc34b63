"""What Docker and Podman say of a container, and what can be done inside one."""
