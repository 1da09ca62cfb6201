//! Parses and validates a CSV file of items, as people and spreadsheets save it.

use std::collections::HashMap;

use csv::{ReaderBuilder, StringRecord, StringRecordsIntoIter};

use super::csv_escape::unescape_id;
use crate::model::{
    check_text,
    limits::{MAX_ID_BYTES, MAX_QUANTITY},
};

pub const COLUMN_NAMES: [&str; 2] = ["stock_id", "quantity"];
const DELIMITERS: [u8; 3] = *b",;\t";
/// The header must be among this many non-empty rows.
const MAX_HEADER_ROWS: usize = 100;

pub struct ItemRow {
    /// The line of the file on which the row starts, from 1.
    pub number: usize,
    pub stock_id: String,
    pub quantity: i64,
}

#[derive(Debug, serde::Serialize)]
pub struct RowProblem {
    pub row: usize,
    pub message: String,
}

/// Returns every row, or else every problem.
pub fn parse_rows(text: &str) -> Result<Vec<ItemRow>, Vec<RowProblem>> {
    let Header { mut records, columns, title_records } =
        find_header(text).map_err(|problem| vec![problem])?;
    let mut problems =
        Vec::from_iter(title_records.iter().filter_map(|record| check_title(record, &columns)));
    let (mut rows, mut first_rows) = (Vec::new(), HashMap::new());
    while let Some(record) = records.read_record() {
        let mut report = |message| problems.push(RowProblem { row: record.number, message });
        if record.has_unclosed_quote {
            report("a quotation mark is not closed, so the following rows are part of one cell".into());
            continue;
        } else if let Some(extra) =
            record.cells.iter().skip(columns.named_count).find(|cell| !cell.trim().is_empty())
        {
            report(format!(
                "{extra:?} is beyond the header's last column; quote a cell that contains the delimiter"
            ));
            continue;
        } else if record.cells.len() > columns.cell_count {
            report(format!(
                "the row has {} cells and the header has {}; quote a cell that contains the delimiter",
                record.cells.len(),
                columns.cell_count
            ));
            continue;
        }
        let [id_cell, quantity_cell] = columns.select_cells(&record);
        let stock_id = unescape_id(id_cell).to_owned();
        if let Err(error) = check_text("stock_id", &stock_id, MAX_ID_BYTES) {
            report(error.message);
        } else if let Some(first_row) = first_rows.get(&stock_id) {
            report(format!(
                "stock_id {stock_id:?} is a duplicate of row {first_row}; keep one row for each item"
            ));
        } else {
            first_rows.insert(stock_id.clone(), record.number);
        }
        match parse_quantity(quantity_cell) {
            Ok(quantity) => rows.push(ItemRow { number: record.number, stock_id, quantity }),
            Err(message) => report(message),
        }
    }
    problems.extend(check_total_row(&rows));
    if problems.is_empty() { Ok(rows) } else { Err(problems) }
}

/// The `csv` crate keeps the quotation marks of a cell that has spaces before them.
fn trim_cell(cell: &str) -> &str {
    let unquoted = cell.trim().strip_circumfix('"', '"').filter(|_| cell.starts_with(char::is_whitespace));
    unquoted.unwrap_or(cell).trim()
}

fn parse_quantity(cell: &str) -> Result<i64, String> {
    if cell.is_empty() {
        return Err("quantity is blank; give a number, or 0 for an item that is sold out".into());
    }
    // Three zeros could follow a thousands separator.
    let digits = match cell.rsplit_once(['.', ',']) {
        Some((digits, "0" | "00")) => digits,
        _ => cell,
    };
    digits.parse().ok().filter(|quantity| (0..=MAX_QUANTITY).contains(quantity)).ok_or_else(|| {
        format!(
            "quantity is {cell:?}; give a whole number from 0 to {MAX_QUANTITY}, without thousands separators"
        )
    })
}

/// Rejects an item above the header, which would be skipped as a title.
fn check_title(record: &Record, columns: &Columns) -> Option<RowProblem> {
    let [id_cell, quantity_cell] = columns.select_cells(record);
    (!id_cell.is_empty() && parse_quantity(quantity_cell).is_ok()).then(|| RowProblem {
        row: record.number,
        message: format!(
            "{id_cell:?} has a quantity but is above the header; move the row below it, or delete it"
        ),
    })
}

/// Rejects a spreadsheet's sum below the items, which would become an item.
fn check_total_row(rows: &[ItemRow]) -> Option<RowProblem> {
    let (last, others) = rows.split_last()?;
    let has_label = ["total", "grand total", "sum"].contains(&last.stock_id.to_lowercase().trim_suffix(':'));
    let is_sum = || others.iter().map(|row| i128::from(row.quantity)).sum::<i128>() == last.quantity.into();
    let message = format!("{:?} is the sum of the rows above it; delete this row", last.stock_id);
    (has_label && others.len() > 1 && is_sum()).then_some(RowProblem { row: last.number, message })
}

struct Columns {
    /// In the order of [`COLUMN_NAMES`].
    indexes: [usize; 2],
    /// The number of header cells up to the last one that has a name.
    named_count: usize,
    /// The number of header cells, with trailing empty ones.
    cell_count: usize,
}

impl Columns {
    fn select_cells<'a>(&self, record: &'a Record) -> [&'a str; 2] {
        self.indexes.map(|index| trim_cell(record.cells.get(index).unwrap_or_default()))
    }
}

struct Header<'a> {
    /// Continues after the header.
    records: RecordReader<'a>,
    columns: Columns,
    /// The records above the header.
    title_records: Vec<Record>,
}

/// Finds the delimiter and the row that give both column names.
fn find_header(text: &str) -> Result<Header<'_>, RowProblem> {
    for delimiter in DELIMITERS {
        let (mut records, mut title_records) = (RecordReader::new(text, delimiter), Vec::new());
        for _ in 0..MAX_HEADER_ROWS {
            let Some(record) = records.read_record() else { break };
            let names = Vec::from_iter(
                record.cells.iter().map(|cell| trim_cell(cell).to_lowercase().replace([' ', '-'], "_")),
            );
            let matches = COLUMN_NAMES
                .map(|column| Vec::from_iter((0..names.len()).filter(|&index| names[index] == column)));
            match matches.each_ref().map(Vec::as_slice) {
                [[], _] | [_, []] => title_records.push(record),
                [&[id_index], &[quantity_index]] => {
                    let named_count = names.iter().rposition(|name| !name.is_empty()).unwrap_or_default() + 1;
                    let columns =
                        Columns { indexes: [id_index, quantity_index], named_count, cell_count: names.len() };
                    return Ok(Header { records, columns, title_records });
                }
                _ => {
                    let message = "the header has stock_id or quantity twice; rename one column".into();
                    return Err(RowProblem { row: record.number, message });
                }
            }
        }
    }
    let message =
        "no header has the columns stock_id and quantity, separated by a comma, a semicolon or a tab".into();
    Err(RowProblem { row: 1, message })
}

struct Record {
    number: usize,
    cells: StringRecord,
    has_unclosed_quote: bool,
}

/// Reads non-empty records with their line numbers. The `csv` crate's own numbers are too low after an empty line
/// or a carriage return.
struct RecordReader<'a> {
    text: &'a str,
    delimiter: char,
    records: StringRecordsIntoIter<&'a [u8]>,
    /// The byte offset and line number at which the last record starts.
    offset: usize,
    line_number: usize,
}

impl<'a> RecordReader<'a> {
    fn new(text: &'a str, delimiter: u8) -> Self {
        let reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(text.as_bytes());
        Self { text, delimiter: delimiter.into(), records: reader.into_records(), offset: 0, line_number: 1 }
    }

    fn read_record(&mut self) -> Option<Record> {
        let mut records = self.records.by_ref().map(|record| record.expect("the input is UTF-8 in memory"));
        let cells = records.find(|cells| cells.iter().any(|cell| !cell.trim().is_empty()))?;
        let end = self.records.reader().position().byte() as usize;
        let source = self.text[cells.position()?.byte() as usize..end].trim_start_matches(['\r', '\n']);
        let skipped = &self.text[self.offset..end - source.len()];
        self.line_number += skipped.matches(['\r', '\n']).count() - skipped.matches("\r\n").count();
        self.offset += skipped.len();
        let has_unclosed_quote =
            source.trim_end().contains(['\r', '\n']) && !are_quotes_closed(source, self.delimiter);
        Some(Record { number: self.line_number, cells, has_unclosed_quote })
    }
}

/// Whether each quoted cell of the record `source` ends at a delimiter or a line end. The `csv` crate also accepts
/// a later cell's opening quotation mark as the closing one.
fn are_quotes_closed(mut source: &str, delimiter: char) -> bool {
    loop {
        if source.starts_with('"') {
            // An escaped quotation mark reads as the end of one quoted part and the start of the next.
            while let Some(quoted) = source.strip_prefix('"') {
                let Some((_, rest)) = quoted.split_once('"') else { return false };
                source = rest;
            }
            if !source
                .trim_start_matches(' ')
                .chars()
                .next()
                .is_none_or(|c| [delimiter, '\r', '\n'].contains(&c))
            {
                return false;
            }
        }
        let Some((_, rest)) = source.split_once(delimiter) else { return true };
        source = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreadsheet_forms_give_same_rows() {
        for text in [
            "stock_id,quantity\n007,5\n帽,0",
            "Stock, week 2\r\n\r\nName;Stock ID;QUANTITY;\r\n\"a;b\";007;5,00;\r\n;;;\r\n;帽;0;\r\n",
            " quantity \t stock_id\r 5 \t \"007\" \r\r0\t帽\r",
        ] {
            let rows = parse_rows(text).unwrap();
            assert_eq!(
                Vec::from_iter(rows.iter().map(|row| (&*row.stock_id, row.quantity))),
                [("007", 5), ("帽", 0)]
            );
        }
    }

    fn list_problem_rows(text: &str) -> Vec<usize> {
        parse_rows(text).err().unwrap_or_default().iter().map(|problem| problem.row).collect()
    }

    #[test]
    fn item_above_header_is_reported() {
        assert_eq!(list_problem_rows("apple,1\nboot,2\nstock_id,quantity\ntie,3"), [1, 2]);
        assert_eq!(list_problem_rows("Count;May\n2027\n1;apple\nquantity;stock_id\n3;tie"), [3]);
    }

    #[test]
    fn multi_line_cell_must_end_at_delimiter_or_line_end() {
        let header = "stock_id,quantity,note\n";
        assert_eq!(list_problem_rows(&format!("{header}q1,1,\"big\nq2,2,x\nq3,3,\"small\nq4,4,")), [2]);
        let rows = parse_rows(&format!("{header}5\" nail,1,\"a,\n\"\"b\"\"\" \r\n\"c\nd\",2,\"\"")).unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &*row.stock_id)), ["5\" nail", "c\nd"]);
    }

    #[test]
    fn row_with_more_cells_than_header_is_reported() {
        assert_eq!(list_problem_rows("stock_id,quantity,note\nt1,1,200,\nt2,1,\nt3,1"), [2]);
        assert_eq!(list_problem_rows("stock_id,quantity,\nt1,1,\nt2,1,200\nt3,1,,"), [3, 4]);
    }

    #[test]
    fn every_problem_is_reported_with_its_line_number() {
        let text =
            "Title\n\nstock_id,quantity,note\na,\n\n\na,1\nb,1.000\n,2\nc,-1\nd,1,2,3\ne,1,\"open\nf,1\n";
        for line_end in ["\n", "\r\n", "\r"] {
            let problems = parse_rows(&text.replace('\n', line_end)).err().unwrap();
            assert_eq!(Vec::from_iter(problems.iter().map(|problem| problem.row)), [4, 7, 8, 9, 10, 11, 12]);
        }
        for text in [
            "",
            "sku,count\na,1",
            "stock_id,quantity,quantity\na,1,2",
            "stock_id,quantity\na,1\nb,2\nTotal,3",
        ] {
            assert_eq!(parse_rows(text).err().unwrap().len(), 1, "{text:?}");
        }
    }
}
