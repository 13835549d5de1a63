//! The pages of the manual, as their code blocks, links and anchors.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::{read, sh};

pub struct Block {
    pub language: String,
    pub text: String,
    /// The reason in a `<!-- not run: REASON -->` just above the block.
    pub not_run: Option<String>,
}

#[derive(Default)]
pub struct Page {
    pub blocks: Vec<Block>,
    pub links: Vec<String>,
    pub anchors: Vec<String>,
}

/// Every page's path in the repository.
pub fn pages() -> Vec<String> {
    sh("cd /tmp/source && find *.md docs -name '*.md' -not -path '*/.*'").ok().lines().map(String::from).collect()
}

impl Page {
    pub fn read(path: &str) -> Self {
        let source = read(format!("/tmp/source/{path}"));
        let (mut page, mut text, mut not_run) = (Self::default(), String::new(), None);
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Html(html) => {
                    not_run = html
                        .trim()
                        .strip_prefix("<!-- not run:")
                        .and_then(|rest| rest.strip_suffix("-->"))
                        .map(String::from);
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string())
                }
                Event::Start(Tag::CodeBlock(kind)) => {
                    let language =
                        if let CodeBlockKind::Fenced(name) = kind { name.into_string() } else { String::new() };
                    page.blocks.push(Block { language, text: String::new(), not_run: not_run.take() });
                    text.clear();
                }
                Event::Start(Tag::Heading { .. } | Tag::Paragraph) => (text, not_run) = (String::new(), None),
                Event::Text(part) | Event::Code(part) => text += &part,
                Event::End(TagEnd::CodeBlock) => page.blocks.last_mut().unwrap().text = text.clone(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                _ => {}
            }
        }
        page
    }
}

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    heading.to_lowercase().replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-")
}
