"""Plain functions from a recorded pass to findings' facts and to figures. Nothing here touches a tensor of the run."""
