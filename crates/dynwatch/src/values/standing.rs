/// How far the server that gave an answer can be believed. A 404, a 403 or a miss in discovery is only what one server
/// holds in memory, and that server may be starting, cut off from etcd, or a gateway without a backend.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// It has just answered 200 for `/readyz`, on the same connection.
    Well,
    /// `/readyz` is closed to us.
    Unknowable,
    /// With the reason.
    Unwell(String),
}
