"""An exported graph in 8-bit integers, held to the AP of the float32 one."""
