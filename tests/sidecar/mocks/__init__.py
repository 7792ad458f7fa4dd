"""HTTP engines without a model. They refuse, or hang, where the real ones would."""
