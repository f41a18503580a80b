import jinja2

from workers.codegen.template_cache import TemplateCache


def test_a_template_is_parsed_again_only_if_it_changed_or_its_file_is_damaged(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path))
    parsed = []

    class Counting(jinja2.Environment):
        def compile(self, source, *arguments):
            parsed.append(source)
            return super().compile(source, *arguments)

    def rendered(source):
        fresh = Counting(loader=jinja2.DictLoader({"t": source}), bytecode_cache=TemplateCache())
        return fresh.get_template("t").render(x=1)

    assert [rendered(text) for text in ("a{{x}}", "a{{x}}", "b{{x}}")] == ["a1", "a1", "b1"]
    assert len(parsed) == 2
    for path in (tmp_path / "templates" / "programs").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert rendered("a{{x}}") == "a1"
    assert len(parsed) == 3
