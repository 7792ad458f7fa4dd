"""An answer's continuity over several attempts, and the joining of a unary one."""
