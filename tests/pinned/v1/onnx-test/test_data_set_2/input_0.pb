
BuniformJ=°:3>q5