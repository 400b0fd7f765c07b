"""What schedulers say of their queues, and of the jobs that wait in them."""
