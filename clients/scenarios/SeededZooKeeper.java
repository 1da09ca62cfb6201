import java.io.File;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.zookeeper.server.ZooKeeperServer;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Runs a ZooKeeper server whose zxid is too large for a fencing token, with other clients' locks under /locks.
 * Its argument is the data directory. It prints its port when it is ready.
 */
public final class SeededZooKeeper {
    public static void main(String[] arguments) throws Exception {
        var tree = new DataTree();
        for (var path : new String[] {
            "/locks",
            "/locks/mutex",
            "/locks/mutex/curator-lock-0000000000",
            "/locks/latch",
            "/locks/latch/curator-latch-0000000000",
        }) {
            tree.createNode(path, new byte[0], Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 0);
        }
        tree.createNode("/locks/read-only", new byte[0], Ids.READ_ACL_UNSAFE, 0, -1, 1, 0);
        tree.lastProcessedZxid = 1L << 60;

        var directory = new File(arguments[0]);
        new FileTxnSnapLog(directory, directory).save(tree, new ConcurrentHashMap<>(), true);
        var listener = ServerCnxnFactory.createFactory(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 0);
        listener.startup(new ZooKeeperServer(directory, directory, 2000));
        System.out.println(listener.getLocalPort());
    }
}
