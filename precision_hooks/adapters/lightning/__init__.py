"""Lightning's Trainer and Fabric, from either package."""
