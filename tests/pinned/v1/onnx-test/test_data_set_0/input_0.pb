
BuniformJj;ý¹Þ¸l=