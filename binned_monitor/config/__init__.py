"""From job parameters and the model's schema to a Plan."""
