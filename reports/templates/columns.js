// The rows of a Chrome trace, from the columns that the report stores. A row is built on request.

class ChromeRows {
  constructor(opening, { forms, formOf, deltas }) {
    this.opening = opening;
    this.formOf = formOf;
    const columns = new Map(Object.entries(deltas).map(([name, list]) => [name, { list, next: 0, value: 0 }]));
    this.forms = forms.map(([fixed, names]) => ({ fixed, names, columns: names.map((name) => columns.get(name)) }));
    // Every row's numbers, end to end.
    this.numbers = new Float64Array([...columns.values()].reduce((sum, { list }) => sum + list.length, 0));
    this.offsets = new Uint32Array(formOf.length);
    let offset = 0;
    formOf.forEach((form, index) => {
      this.offsets[index] = offset;
      for (const column of this.forms[form].columns) {
        this.numbers[offset++] = column.value += column.list[column.next++];
      }
    });
  }

  // The fields that are not numbers.
  fixed(index) {
    return this.forms[this.formOf[index]].fixed;
  }

  // "ts" and "dur" are in nanoseconds here.
  number(index, name) {
    const position = this.forms[this.formOf[index]].names.indexOf(name);
    return position < 0 ? undefined : this.numbers[this.offsets[index] + position];
  }

  row(index) {
    const { fixed, names } = this.forms[this.formOf[index]];
    const row = fixed.args ? { ...fixed, args: { ...fixed.args } } : { ...fixed };
    names.forEach((name, position) => {
      const value = this.numbers[this.offsets[index] + position];
      if (name.startsWith(".")) row.args[name.slice(1)] = value;
      else row[name] = name === "id" ? value : value / 1000;
    });
    return row;
  }

  file() {
    // Strict parsers refuse a lone surrogate even as an escape, so spell it out as text.
    const spelt = (text) => text.replace(/\\(?:\\|(ud[89a-f]..))/g, (all, lone) => (lone ? `\\${all}` : all));
    const lines = this.formOf.map((_, index) => spelt(JSON.stringify(this.row(index))));
    return new Blob([this.opening, lines.join(",\n"), "\n]}\n"], { type: "application/json" });
  }
}
