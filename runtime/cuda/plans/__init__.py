"""A plan is one step of a kernel, built for one shape and ready to launch. Each kind of step has a module."""
