"""Every module here that defines `run(bench)` is a suite; `bench` is a `frame.Bench`."""
