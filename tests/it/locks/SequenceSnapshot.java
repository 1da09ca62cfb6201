import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/**
 * Writes a ZooKeeper snapshot whose sequence counters are near overflow, which would take weeks of creates.
 * Its arguments are the data directory, and then PATH=COUNTER for each znode, parents first.
 */
public final class SequenceSnapshot {
    public static void main(String[] arguments) throws Exception {
        var tree = new DataTree();
        for (int index = 1; index < arguments.length; index++) {
            var pair = arguments[index].split("=");
            tree.createNode(pair[0], new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, 0, -1, 0, 0);
            tree.getNode(pair[0]).stat.setCversion(Integer.parseInt(pair[1]));
        }
        var directory = new File(arguments[0]);
        new FileTxnSnapLog(directory, directory).save(tree, new ConcurrentHashMap<>(), true);
    }
}
