"""Joining a job: a rank's place, a coordinator that rank 0 hosts, and leaving at exit."""
