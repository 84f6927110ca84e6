use std::fmt;

use anyhow::{Result, ensure};

/// The name of a container image. A part that it lacks is empty.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Image {
    pub repository: String,
    pub tag: String,
    pub digest: String,
}

impl Image {
    pub fn parse(text: &str) -> Result<Self> {
        const FORM: &str =
            "write it like registry.example.com/team/operator:1.2.0, with the path in lower case";
        let (name, digest) =
            text.trim().split_once('@').map_or((text.trim(), None), |(name, digest)| (name, Some(digest)));
        // A registry's port has a colon too.
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (repository, tag) = tagged.map_or((name, None), |(repository, tag)| (repository, Some(tag)));
        let (registry, path) = repository.split_once('/').unwrap_or(("none", repository));
        let is_word = |part: &str, further: &str| {
            !part.is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || further.contains(c))
        };
        let is_digest = |digest: &str| {
            let hex = digest.strip_prefix("sha256:").or(digest.strip_prefix("sha512:")).unwrap_or_default();
            matches!(hex.len(), 64 | 128) && hex.chars().all(|c| c.is_ascii_hexdigit())
        };
        let is_fit = is_word(registry, ":[]")
            && path.split('/').all(|part| is_word(part, "") && part == part.to_lowercase())
            && tag.is_none_or(|tag| is_word(tag, "") && tag.len() <= 128)
            && digest.is_none_or(is_digest);
        // It may hold a password, so the error must not quote it.
        ensure!(is_fit, "invalid --image: {FORM}");
        Ok(Self {
            repository: repository.into(),
            tag: tag.unwrap_or_default().into(),
            digest: digest.unwrap_or_default().into(),
        })
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        let mut parts =
            [(':', &self.tag), ('@', &self.digest)].into_iter().filter(|(_, part)| !part.is_empty());
        parts.try_for_each(|(sign, part)| write!(f, "{sign}{part}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_split_and_joined_again_or_refused() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (text, parts) in [
            ("app".into(), ["app", "", ""]),
            (" app:1.10\n".into(), ["app", "1.10", ""]),
            ("Host:5000/a/b".into(), ["Host:5000/a/b", "", ""]),
            (format!("host:5000/a:V1@{digest}"), ["host:5000/a", "V1", &digest]),
        ] {
            let text: String = text;
            let image = Image::parse(&text).unwrap();
            assert_eq!([&image.repository, &image.tag, &image.digest], parts);
            assert_eq!(image.to_string(), text.trim());
        }
        for text in
            ["", "a b", "a:", "App:1", "https://host/a", "a/{{b}}", "a@sha256:1", "user:pass@host/a", "a//b"]
        {
            assert!(Image::parse(text).is_err(), "{text}");
        }
    }
}
