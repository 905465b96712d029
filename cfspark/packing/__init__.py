"""The archive of `cfspark pack`: a relocatable copy of the running interpreter, cfspark and its dependencies."""
