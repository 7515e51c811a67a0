//! The names of models, revisions and files.

/// `owner/model@revision`.
pub(crate) struct Name {
    pub(crate) repository: String,
    pub(crate) revision: String,
}

impl Name {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        // The cache spells a slash as `--`, so a name with those would share another's folder.
        let is_repository = repository.split('/').count() <= 2 && !repository.contains("--");
        (is_repository && is_plain_path(repository) && is_plain_path(revision))
            .then(|| Self { repository: repository.to_owned(), revision: revision.to_owned() })
    }
}

/// Whether it is the same in a URL and on any disk, and stays inside its folder.
pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

/// Whether it can be one part of such a path.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}

pub(crate) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
}

/// Whether a revision is a whole commit hash, whose files never change.
pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && is_hex(revision)
}
