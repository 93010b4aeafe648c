"""The relation module's equations in an order that is fast, and linear in memory."""
