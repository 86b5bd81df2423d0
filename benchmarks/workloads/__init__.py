"""One family of workloads a module. Peers are imported inside their own set-up."""
