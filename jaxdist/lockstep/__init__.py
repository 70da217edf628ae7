"""The driver that makes an optax transformation of a rule, whose workers meet in collectives."""
