
BuniformJÊ¹ž» ¹;?