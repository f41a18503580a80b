// The nearest float16. Loads and stores of half need no extension, though arithmetic on it would.
float{{ n }} half_of_{{ source }}{{ n }}({{ source }}{{ n }} x)
{
    ushort{{ n }} bits;
    vstore_half{{ n }}_rte(x, 0, (private half *)&bits);
    return vload_half{{ n }}(0, (const private half *)&bits);
}
