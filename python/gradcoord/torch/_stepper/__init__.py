"""The Stepper: a layout from a model, the window's loop, and the step."""
