//! Fields that an apply sets only when it creates.
//!
//! Leaving such a field out of later applies would remove it while it is still ours, and the server would put its
//! default there. So it is sent with its stored value, until another manager has taken it.

use serde_json::Value;

use crate::{
    Error,
    children::body::is_secret,
    object::{Digest, ManagedFields},
    values::{error::Result, path::FieldPath, served::Served},
};

/// Each may be ours or not, and [`Initial::explains`] tries every combination.
const MAX_FIELDS: usize = 8;

pub(crate) struct Initial(Vec<FieldPath>);

impl Initial {
    /// `body` is as the server will store it.
    pub fn new(fields: &[FieldPath], body: &Value, served: &Served) -> Result<Self> {
        let too_many = fields.len() > MAX_FIELDS;
        let mut fields = fields.to_vec();
        for field in &mut fields {
            let given = field.to_string();
            if is_secret(served) && field.0[0] == "stringData" {
                field.0[0] = "data".into();
            }
            let reason = match Vec::from_iter(field.0.iter().map(String::as_str))[..] {
                _ if too_many => format!("an apply can have at most {MAX_FIELDS}"),
                _ if field.get(body).is_none() => "the body does not have it".into(),
                ["metadata", "labels" | "annotations", _] => continue,
                ["apiVersion" | "kind" | "metadata", ..] => "it says which object this is, or whose".into(),
                _ => continue,
            };
            return Err(Error::invalid("initial field", &given, reason));
        }
        Ok(Self(fields))
    }

    /// The part of the body that stays ours.
    pub fn without(&self, body: &Value) -> Value {
        let mut body = body.clone();
        self.0.iter().for_each(|field| field.replace(&mut body, None));
        body
    }

    /// Whether what we have applied differs from the body only by initial fields that we still hold.
    pub fn explains(
        &self,
        held: Digest,
        body: &Value,
        stored: &Value,
        digest: impl Fn(&Value) -> Digest,
    ) -> bool {
        (1..1 << self.0.len()).rev().any(|still_ours: u32| {
            let mut body = body.clone();
            for (bit, field) in self.0.iter().enumerate() {
                field.replace(&mut body, field.get(stored).filter(|_| still_ours >> bit & 1 == 1));
            }
            digest(&body) == held
        })
    }

    /// Makes `body` one that leaves the initial fields as they are in `stored`, which has its `managedFields`.
    pub fn leave_as_stored(&self, body: &mut Value, stored: &Value, manager: &str) {
        for field in &self.0 {
            let is_anothers = ManagedFields::of(stored).is_only_anothers(field, manager);
            field.replace(body, field.get(stored).filter(|_| !is_anothers));
        }
    }

    /// Gives `object` the initial fields of `stored` again.
    pub fn restore(&self, object: &mut Value, stored: &Value) {
        self.0.iter().for_each(|field| field.replace(object, field.get(stored)));
    }

    /// Whether a refusal is about an initial field, which a repair would then remove.
    pub fn is_named_by(&self, refusal: &Error) -> bool {
        let Error::Api(refusal) = refusal else { return false };
        let causes = refusal.status().details.iter().flat_map(|details| &details.causes);
        let mut steps = causes.flat_map(|cause| cause.field.split(['.', '[', ']']));
        steps.any(|step| self.0.iter().any(|field| field.0.last().is_some_and(|name| name == step)))
    }
}
