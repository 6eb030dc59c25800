"""The work behind `recommend_precision`: how a plan is applied, how it is measured, and which plans are tried."""
