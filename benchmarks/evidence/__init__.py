"""Whether Flooding-X makes a six-layer model harder to attack: the cases of PLAN.md."""
