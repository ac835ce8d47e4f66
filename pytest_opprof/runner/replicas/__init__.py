"""Further processes that run one test on request, since one process is one sample."""
