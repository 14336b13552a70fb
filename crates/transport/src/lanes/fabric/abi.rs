//! What Conga uses of libfabric's C interface. A structure that only the library allocates ends at its last field of
//! interest, and an entry of a table that is never called is a `usize`.

use std::ffi::{c_char, c_int, c_void};

/// Also lists the layouts, for the test against the headers.
macro_rules! structures {
    ($($name:ident = $c_name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*

        #[cfg(test)]
        fn layouts() -> String {
            let mut checks = String::new();
            $($(
                let (of, field) = (stringify!($c_name), stringify!($field).trim_start_matches("r#"));
                let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                checks += &format!("CHECK(offsetof(struct {of}, {field}) == {offset});\n");
                checks += &format!("CHECK(sizeof(((struct {of} *)0)->{field}) == {size});\n");
            )*)*
            checks
        }
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        fn values() -> String {
            [$(format!("CHECK({} == {}ull);\n", stringify!($name), $name),)*].concat()
        }
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_ORDER_WAW: u64 = 1 << 4;
    FI_ORDER_RMA_WAW: u64 = 1 << 35;
    FI_ORDER_RAR: u64 = 1;
    FI_ORDER_RMA_RAR: u64 = 1 << 32;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_RM_ENABLED: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_EAVAIL: c_int = 259;
    FI_ETRUNC: c_int = 265;
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Any source, for a receive.
pub const ANY_ADDRESS: u64 = u64::MAX;

/// The provider's to use while an operation is under way.
pub type OperationContext = [usize; 8];

type Any = *mut c_void;
type Open<Parent, Attributes, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attributes, *mut *mut Child, Any) -> c_int;
type Transfer = unsafe extern "C" fn(*mut Endpoint, Any, usize, Any, u64, Any) -> isize;
type RemoteTransfer = unsafe extern "C" fn(*mut Endpoint, *const RmaMessage, u64) -> isize;

structures! {
    Info = fi_info {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Any,
        dest_addr: Any,
        handle: Any,
        tx_attr: *mut TransmitAttributes,
        rx_attr: Any,
        ep_attr: *mut EndpointAttributes,
        domain_attr: *mut DomainAttributes,
        fabric_attr: *mut FabricAttributes,
    }
    TransmitAttributes = fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
    }
    EndpointAttributes = fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
    }
    DomainAttributes = fi_domain_attr {
        domain: Any,
        name: *const c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
    }
    FabricAttributes = fi_fabric_attr {
        fabric: Any,
        name: *const c_char,
        prov_name: *const c_char,
    }

    Fid = fid {
        fclass: usize,
        context: Any,
        ops: *const FidCalls,
    }
    FidCalls = fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, Any) -> c_int,
    }

    Fabric = fid_fabric {
        fid: Fid,
        ops: *const FabricCalls,
    }
    FabricCalls = fi_ops_fabric {
        size: usize,
        domain: Open<Fabric, Info, Domain>,
        passive_ep: usize,
        eq_open: usize,
        wait_open: usize,
        trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
    }

    Domain = fid_domain {
        fid: Fid,
        ops: *const DomainCalls,
        mr: *const RegionCalls,
    }
    DomainCalls = fi_ops_domain {
        size: usize,
        av_open: Open<Domain, AddressVectorAttributes, AddressVector>,
        cq_open: Open<Domain, QueueAttributes, CompletionQueue>,
        endpoint: Open<Domain, Info, Endpoint>,
    }
    RegionCalls = fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(*mut Fid, Any, usize, u64, u64, u64, u64, *mut *mut MemoryRegion, Any) -> c_int,
    }
    MemoryRegion = fid_mr {
        fid: Fid,
        mem_desc: Any,
        key: u64,
    }

    AddressVectorAttributes = fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: usize,
        map_addr: usize,
        flags: u64,
    }
    AddressVector = fid_av {
        fid: Fid,
        ops: *const AddressVectorCalls,
    }
    AddressVectorCalls = fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut AddressVector, Any, usize, *mut u64, u64, Any) -> c_int,
    }

    QueueAttributes = fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: usize,
    }
    CompletionQueue = fid_cq {
        fid: Fid,
        ops: *const QueueCalls,
    }
    QueueCalls = fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut CompletionQueue, *mut Completion, usize) -> isize,
        readfrom: usize,
        readerr: unsafe extern "C" fn(*mut CompletionQueue, *mut FailedCompletion, u64) -> isize,
    }
    Completion = fi_cq_msg_entry {
        op_context: usize,
        flags: u64,
        len: usize,
    }
    FailedCompletion = fi_cq_err_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
    }

    Endpoint = fid_ep {
        fid: Fid,
        ops: Any,
        cm: *const ConnectionCalls,
        msg: *const MessageCalls,
        rma: *const RmaCalls,
    }
    ConnectionCalls = fi_ops_cm {
        size: usize,
        setname: usize,
        getname: unsafe extern "C" fn(*mut Fid, Any, *mut usize) -> c_int,
    }
    MessageCalls = fi_ops_msg {
        size: usize,
        recv: Transfer,
        recvv: usize,
        recvmsg: usize,
        send: Transfer,
        sendv: usize,
        sendmsg: usize,
        inject: unsafe extern "C" fn(*mut Endpoint, *const u8, usize, u64) -> isize,
    }
    RmaCalls = fi_ops_rma {
        size: usize,
        read: usize,
        readv: usize,
        readmsg: RemoteTransfer,
        write: usize,
        writev: usize,
        writemsg: RemoteTransfer,
    }
    RmaMessage = fi_msg_rma {
        msg_iov: *const libc::iovec,
        desc: *mut Any,
        iov_count: usize,
        addr: u64,
        rma_iov: *const RemoteRange,
        rma_iov_count: usize,
        context: Any,
        data: u64,
    }
    RemoteRange = fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
}

/// Room for a [`FailedCompletion`], which has grown between versions.
pub type FailureRoom = [u64; 16];

/// Those of the library's own symbols that are used.
pub struct Symbols {
    pub version: unsafe extern "C" fn() -> u32,
    pub getinfo: unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub freeinfo: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttributes, *mut *mut Fabric, Any) -> c_int,
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// `CPATH` chooses other headers than the system's.
#[test]
fn the_declarations_match_the_headers() {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let compiles = |source: &str, errors: Stdio| {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-w", "-xc", "-"]).stdin(Stdio::piped()).stderr(errors);
        let Ok(mut compiler) = compiler.spawn() else { return false };
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        compiler.wait().unwrap().success()
    };
    let mut source = ["fi_cm", "fi_errno", "fi_rma"].map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    if !compiles(&source, Stdio::null()) {
        return writeln!(std::io::stderr(), "skipped: there is no C compiler with libfabric's headers").unwrap();
    }
    source += "#define CHECK(fact) _Static_assert(fact, #fact)\n";
    let whole = [
        ("fi_av_attr", size_of::<AddressVectorAttributes>()),
        ("fi_cq_attr", size_of::<QueueAttributes>()),
        ("fi_cq_msg_entry", size_of::<Completion>()),
        ("fi_msg_rma", size_of::<RmaMessage>()),
        ("fi_rma_iov", size_of::<RemoteRange>()),
        ("fi_context2", size_of::<OperationContext>()),
    ];
    source.extend(whole.map(|(name, size)| format!("CHECK(sizeof(struct {name}) == {size});\n")));
    source += &format!("CHECK(sizeof(struct fi_cq_err_entry) <= {});\n", size_of::<FailureRoom>());
    assert!(compiles(&[source, layouts(), values()].concat(), Stdio::inherit()));
}
