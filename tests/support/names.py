"""Names that some destination dislikes, with pairs that a careless mapping would make one."""

HARD_NAMES = [
    "val/AR@100",
    "val/AR_100",
    "val/AR_x40_100",
    "two words",
    "quo\"t'es",
    "new\nline",
    "\x1b[2Jescape",
    "损失/λ",
    "a//b",
    "/rooted/",
    "../up",
    "star*",
    "dotted.name",
    "_step",
    "global_step",
    "long" * 200 + "a",
    "long" * 200 + "b",
]
