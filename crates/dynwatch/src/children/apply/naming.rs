//! Where a child goes: its namespace, and its name if the body has only a `generateName`.
//!
//! A name that the server chooses is lost with its answer, and the next pass would make a second child. So the suffix is a
//! hash of what the child is for.

use serde_json::Value;

use super::ApplyOptions;
use crate::{
    Error, Key,
    children::{ChildWriter, Relation, history::ChildId},
    cluster::{ErasedHandle, Namespaces},
    object::{Record, group_kind, stable_hash},
    request::Place,
    values::error::Result,
};

/// As in the server's own suffixes, there is no vowel, and so no word.
const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_BYTES: u32 = 10;
const SERVERS_SUFFIX_BYTES: usize = 5;
/// The name then fits into a label, as a Job's must.
const MAX_PREFIX_BYTES: usize = 63 - SUFFIX_BYTES as usize;

fn generated_name(prefix: &str, purpose: &[&str]) -> String {
    let (hash, base) = (stable_hash(&[&[prefix], purpose].concat().join("\n")), ALPHABET.len() as u64);
    let suffix =
        (0..SUFFIX_BYTES).map(|digit| char::from(ALPHABET[(hash / base.pow(digit) % base) as usize]));
    prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)].chars().chain(suffix).collect()
}

/// The name of the child that the server has named for a predecessor.
fn earlier_name(place: &Place, owner: &Record, prefix: &str) -> Option<String> {
    let is_it = |child: &Record| {
        child.namespace() == place.key.namespace()
            && child.name().strip_prefix(prefix).is_some_and(|suffix| suffix.len() == SERVERS_SUFFIX_BYTES)
            && child.controller().is_some_and(|controller| controller.is(owner))
            && !child.is_deleting()
            && child.parse::<Value>().is_ok_and(|child| child["metadata"]["generateName"] == prefix)
    };
    place.store.owned_by_uid(owner.uid()).into_iter().filter(is_it).map(|child| child.name().to_owned()).min()
}

impl ChildWriter<'_> {
    /// It gives `metadata` a name if that is to be generated.
    pub(super) fn place_for(
        &self,
        handle: &ErasedHandle,
        metadata: &mut Value,
        options: &ApplyOptions,
    ) -> Result<Place> {
        let find = |metadata: &Value| self.place_of(handle, metadata, options.in_owners_namespace);
        let text = |field: &str| metadata[field].as_str().filter(|text| !text.is_empty()).map(String::from);
        let Some(prefix) = text("generateName").filter(|_| text("name").is_none()) else {
            let needless =
                |_| Err(Error::invalid("option", "instance", "the body needs a generateName, and no name"));
            return options.instance.as_ref().map_or_else(|| find(metadata), needless);
        };
        // All owners of a shared child must come to the same name.
        let owner = self.scope.object().ok().filter(|_| options.relation != Relation::Shared);
        let user = owner.map(|owner| {
            format!("{}/{}/{}", self.scope.author.mark, group_kind(owner.group(), owner.kind()), owner.key())
        });
        let purpose = [user.as_deref(), options.instance.as_deref()].map(Option::unwrap_or_default);
        metadata["name"] = generated_name(&prefix, &purpose).into();
        let place = find(metadata)?;
        if options.instance.is_some() {
            return Ok(place);
        }
        if !self.state.lock().generated.insert(ChildId::at(&place)) {
            return Err(Error::invalid(
                "generateName",
                &prefix,
                "the pass has used it already; tell the children apart by `instance`",
            ));
        }
        match owner
            .filter(|_| place.cached().is_none())
            .and_then(|owner| earlier_name(&place, owner, &prefix))
        {
            Some(name) => metadata["name"] = name.into(),
            None => return Ok(place),
        }
        find(metadata)
    }

    /// The namespace defaults to that of the object being reconciled.
    fn place_of(&self, handle: &ErasedHandle, metadata: &Value, must_stay_home: bool) -> Result<Place> {
        let outside = |why| {
            Error::invalid(
                "child",
                &handle.kind().to_string(),
                format!("{why}, and it must be in its owner's namespace"),
            )
        };
        let text = |field: &str| metadata[field].as_str().filter(|text| !text.is_empty());
        let home = self.scope.object().map_or("", Record::namespace);
        let namespace = text("namespace").unwrap_or(home);
        if must_stay_home && home.is_empty() {
            return Err(outside("it has no owner with a namespace"));
        }
        if must_stay_home && Namespaces::check_one(namespace)? != home {
            return Err(outside("its namespace is another"));
        }
        let name = text("name")
            .ok_or_else(|| Error::invalid("object", "", "it has no metadata.name or generateName"))?;
        let view = handle.view();
        let Some(served) = view.served() else { return Err(view.unavailable(&view.availability).into()) };
        let namespace = match namespace {
            _ if !served.namespaced => String::new(),
            "" => {
                return Err(Error::invalid(
                    "object",
                    name,
                    "it has no metadata.namespace, and no owner to take one from",
                ));
            }
            namespace => Namespaces::check_one(namespace)?,
        };
        let place = Place::find(handle, Key::new(&namespace, name))?;
        if must_stay_home && !place.served.namespaced {
            Err(outside("it is cluster-scoped"))
        } else {
            Ok(place)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_names_never_change() {
        assert_eq!(generated_name("job-", &["m/c/App.example.com/ns/a", "1"]), "job-dvj5mft9q9");
        let long = |last| generated_name(&format!("{}{last}", "a".repeat(80)), &["", ""]);
        assert_eq!((long(1).len(), long(1) == long(2)), (63, false));
    }
}
