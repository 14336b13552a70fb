//! Writes XML in which users' text stays text.

use quick_xml::events::{BytesEnd, BytesStart, BytesText, Event};

pub(super) type Attributes<'a> = &'a [(&'a str, &'a dyn ToString)];

pub(super) struct Xml(quick_xml::Writer<Vec<u8>>);

/// XML cannot hold control characters, even escaped.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

fn tag<'a>(name: &'a str, attributes: Attributes<'_>) -> BytesStart<'a> {
    let mut tag = BytesStart::new(name);
    attributes.iter().for_each(|(key, value)| tag.push_attribute((*key, printable(&value.to_string()).as_str())));
    tag
}

impl Xml {
    pub fn new() -> Self {
        Self(quick_xml::Writer::new_with_indent(Vec::new(), b' ', 2))
    }

    fn write(&mut self, event: Event<'_>) {
        self.0.write_event(event).expect("a Vec takes every write");
    }

    pub fn empty(&mut self, name: &str, attributes: Attributes<'_>) {
        self.write(Event::Empty(tag(name, attributes)));
    }

    pub fn element(&mut self, name: &str, attributes: Attributes<'_>, children: impl FnOnce(&mut Self)) {
        self.write(Event::Start(tag(name, attributes)));
        children(self);
        self.write(Event::End(BytesEnd::new(name)));
    }

    pub fn text(&mut self, name: &str, attributes: Attributes<'_>, text: &str) {
        self.element(name, attributes, |xml| xml.write(Event::Text(BytesText::new(&printable(text)))));
    }

    pub fn finish(self) -> String {
        String::from_utf8(self.0.into_inner()).expect("only text was written") + "\n"
    }
}
