"""Operations, and the three ways to run them: at once, from a plan, and from a compiled plan."""
