"""Behind the hooks, a runner's steps are logged as the environment gives them, and written when it has sampled."""
