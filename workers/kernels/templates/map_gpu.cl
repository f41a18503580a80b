const {{ index }} element = get_global_id(0);
if (element < elements) {
    {{ where }}
    {{ work }}
}
